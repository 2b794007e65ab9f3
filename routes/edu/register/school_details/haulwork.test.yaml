scenarios:
  one_never_inspected:
    env: {INSPECTORATE_TOKEN: example-token}
    given: [edu.register.schools]
    fakes:
      - path: /schools/17/inspection
        headers: {Authorization: Bearer example-token}
        reply: {json: {pupils: {total: 412}, score: "4,5", accessible: "Y"}}
      - path: /schools/18/inspection
        reply: {status: 404}
      - path: /schools/{id}/inspection
        reply: {json: {pupils: {total: "96"}, score: 3.8, accessible: false}}
    expect:
      failed_params: [{school: 18}]
      rows:
        - {school_id: 17, pupils: 412, score: 4.5, accessible: true}
        - {school_id: 23, pupils: 96, score: 3.8, accessible: false}

  # This failure is not in `failed_params`, so the item is xfailed, and a warning names the param.
  one_record_broken:
    given: [edu.register.schools]
    fakes:
      - path: /schools/23/inspection
        reply: {status: 422, json: {detail: the report is being revised}}
      - path: /schools/{id}/inspection
        reply: {json: {pupils: {total: 412}, score: 4.5, accessible: true}}
    expect: {row_count: 2}
