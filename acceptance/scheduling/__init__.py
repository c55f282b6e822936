"""GPU leases, launchers and process supervision."""
