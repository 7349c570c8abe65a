"""The snapreg server: edges (`rpc`, `web`), then rules (`registry`), then SQL (`store`)."""
