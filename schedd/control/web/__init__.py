"""The dashboard, the JSON API and the metrics endpoint. `charts` and `markup` do not import the web server."""
