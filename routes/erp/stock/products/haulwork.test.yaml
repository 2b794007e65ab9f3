contract:
  unique: [code]

scenarios:
  first_night:
    expect: {row_count: 3}

  next_night:
    given: [erp.stock.products::first_night]
    source: [next_day.sql]
    expect:
      rows:
        - {code: KET-1, in_stock: 10}
        - {code: MUG-4, in_stock: 150}
        - {code: LAM-2, in_stock: 3}
        - {code: PAN-7, in_stock: 12}
