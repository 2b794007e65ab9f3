"""The engine: restapi, json, runsql and filecopy, and the hooks that supply them."""
