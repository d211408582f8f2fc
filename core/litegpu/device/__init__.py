"""An open device: its programs, its constants and the cache."""
