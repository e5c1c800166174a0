"""The host as its BMC sees it, read by Redfish."""
