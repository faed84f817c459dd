"""The front process: HTTP, and the state of the service that needs no device."""
