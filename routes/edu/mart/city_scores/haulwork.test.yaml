contract:
  unique: [city]

scenarios:
  first_night:
    given: [edu.register.school_details]  # which is given the schools in turn
    expect:
      rows:
        - {city: Tartu, schools: 1, pupils: 412, best_score: 4.5}
        - {city: Pärnu, schools: 1, pupils: null, best_score: null}
        - {city: unknown, schools: 1, pupils: 96, best_score: 3.8}
