name: Work queue
runner: haulwork

queue:
  url: https://queue.example.com/v3
  retry: 2
  headers:
    Content-Type: application/json
  auth:
    method: oauth2
    token_url: https://login.example.com/token
    client_id: "%QUEUE_CLIENT%"
    client_secret: "%QUEUE_SECRET%"
