"""Reads the host's inventory and sensors from its BMC (baseboard management controller) over Redfish."""
