"""What the client and the server both need: addresses, credentials, limits and wording."""
