"""The process that owns a device, and its supervisor in the front process."""
