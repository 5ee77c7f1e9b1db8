"""The child process that hosts a runtime, its client, and device leases."""
