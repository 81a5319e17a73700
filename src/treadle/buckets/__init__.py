"""Object storage. Only a URL brings this package in: see `locate` in files.py."""
