"""The controller's HTTP interface: the API, the monitoring routes and the dashboard."""
