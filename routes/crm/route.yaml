name: CRM
runner: haulwork

crm:
  url: "%CRM_URL%"
  retry: 3
  auth:
    method: api_key
    name: X-Api-Key
    value: "%CRM_KEY%"
  openapi:
    file: openapi.yaml
    validation: warn
