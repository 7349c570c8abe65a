"""The gRPC edge: it parses, validates and authorises, then hands over to the rules."""
