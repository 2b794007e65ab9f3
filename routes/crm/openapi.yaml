openapi: 3.0.3
info: {title: Example CRM, version: "1"}
paths:
  /deals:
    get:
      operationId: listDeals
      parameters:
        - {name: updated_since, in: query, required: true, schema: {type: string, format: date-time}}
        - {name: updated_until, in: query, schema: {type: string, format: date-time}}
        - {name: cursor, in: query, schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 500}}
      responses:
        "200":
          description: A page of the deals that changed in a window.
          content:
            application/json:
              schema:
                type: object
                required: [deals, next_cursor]
                properties:
                  deals:
                    type: array
                    items:
                      oneOf: [{$ref: "#/components/schemas/Deal"}, {$ref: "#/components/schemas/DeletedDeal"}]
                  next_cursor: {type: string, nullable: true}
components:
  schemas:
    Deal:
      type: object
      required: [id, title, stage, updated]
      properties:
        id: {type: integer, format: int64, minimum: 1}
        title: {type: string, maxLength: 200}
        stage: {type: string, enum: [open, won, lost]}
        amount: {type: number, minimum: 0, maximum: 1000000000, nullable: true}
        updated: {type: string, format: date-time}
        owner: {$ref: "#/components/schemas/Owner"}
    DeletedDeal:
      type: object
      required: [id, deleted, updated]
      additionalProperties: false
      properties:
        id: {type: integer, format: int64, minimum: 1}
        deleted: {type: boolean, enum: [true]}
        updated: {type: string, format: date-time}
    Owner:
      type: object
      nullable: true
      properties:
        email: {type: string, format: email}
