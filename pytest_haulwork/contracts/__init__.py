"""JSON Schema, OpenAPI, table checks, drift and generated replies."""
