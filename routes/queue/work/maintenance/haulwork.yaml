# Takes the process out of maintenance, then notes its state. It has no ver/, so its table is made from cols.
depends: [queue.work.requests]

actions:
  - do: restapi
    api_source:
      api: queue
      method: PUT
      path: /processes/4/maintenance
      body: {Enabled: false}
    single_destination: {file: answer.json}

  - do: restapi
    api_source: {api: queue, path: /processes/4/maintenance}
    single_destination: {file: state.json}

  - do: json
    origin: {file: state.json}
    pkcols: [process]
    cols:
      - {name: process, from: const, data: 4, type: int}
      - {name: in_maintenance, from: data, data: Enabled, type: bool}
