"""One interface over directories and URLs. Nothing outside this package tells them apart."""
