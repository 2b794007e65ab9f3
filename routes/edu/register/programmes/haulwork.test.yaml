scenarios:
  two_years:
    fakes:
      - path: /years/2025/programmes
        reply:
          json:
            - {school: 17, programmes: []}
            - {school: 23, programmes: [{code: KOK-4, title: {et: Kokk}, places: 24}]}
      - path: /years/2026/programmes
        reply:
          json:
            - school: 23
              programmes:
                - {code: KOK-4, title: {et: Kokk}, places: 30}
                - {code: ELE-4, title: {et: "Elektrik "}, places: null}
    expect:
      rows: expected.csv
