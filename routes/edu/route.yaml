name: School register

register:
  url: https://register.example.org/api/v2/
  headers:
    Accept: application/json
  auth:
    method: basic
    username: "%REGISTER_USER%"
    password: "%REGISTER_PASSWORD%"

inspectorate:
  url: https://inspectorate.example.org/
  auth:
    method: bearer
    token: "%INSPECTORATE_TOKEN%"
