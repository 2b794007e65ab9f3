# Every school in the register.
run:
  keep_pause: 20 hours

actions:
  - do: restapi
    api_source:
      api: register
      path: /schools
      params: {lang: et}
      retry: 2
    single_destination: {type: task, file: schools.json}

  - do: json
    origin: {type: task, file: schools.json}
    pkcols: [id]
    cols:
      - {name: id, from: data, data: id, type: int}
      - {name: name, from: data, data: name}
      - {name: kind, from: data, data: kind}
      - {name: city, from: data, data: address.city}
      - {name: founded, from: data, data: founded, type: date}
      - {name: languages, from: data, data: languages, type: "text[]"}
