name: ERP
type: sql
alias: erp  # the profile in dapu's conf/sql.yaml
