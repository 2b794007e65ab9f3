scenarios:
  first_night:
    given: [erp.stock.products]
    expect:
      rows:
        - {category: kitchen, worth: 949}
        - {category: other, worth: 123}
