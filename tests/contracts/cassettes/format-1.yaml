version: 1
interactions:
- request:
    method: POST
    uri: /v1/messages
    body: |-
      {
       "stream": true,
       "system": [
        "Be brief."
       ],
       "messages": [
        {
         "role": "user",
         "content": [
          "Count to 3."
         ]
        }
       ]
      }
    headers: {}
  response:
    status:
      code: 200
      message: ''
    headers:
      content-type:
      - text/event-stream
    body:
      string: |+
        event: message_start
        data: {"type": "message_start", "message": {"id": "msg_1", "type": "message", "role": "assistant", "model": "any", "content": [], "stop_reason": null, "stop_sequence": null, "usage": {"input_tokens": 28, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 1}}}

        event: ping
        data: {"type": "ping"}

        event: content_block_start
        data: {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "toolu_1", "name": "execute", "input": {}}}

        event: content_block_delta
        data: {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": ""}}

        event: content_block_delta
        data: {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": "{\"command\": \"seq"}}

        event: content_block_delta
        data: {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": " 3\"}"}}

        event: content_block_stop
        data: {"type": "content_block_stop", "index": 0}

        event: message_delta
        data: {"type": "message_delta", "delta": {"stop_reason": "tool_use", "stop_sequence": null}, "usage": {"input_tokens": 28, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 22}}

        event: message_stop
        data: {"type": "message_stop"}

- request:
    method: POST
    uri: /v1/messages
    body: |-
      {
       "stream": false,
       "system": [
        "Be brief."
       ],
       "messages": [
        {
         "role": "user",
         "content": [
          "Count to 3."
         ]
        },
        {
         "role": "assistant",
         "content": [
          "[call execute toolu_1]"
         ]
        },
        {
         "role": "user",
         "content": []
        }
       ]
      }
    headers: {}
  response:
    status:
      code: 200
      message: ''
    headers:
      content-type:
      - application/json
    body:
      string: '{"id": "msg_1", "type": "message", "role": "assistant", "model": "any",
        "content": [{"type": "text", "text": "Voil\u00e0: 1, 2, 3."}], "stop_reason":
        "end_turn", "stop_sequence": null, "usage": {"input_tokens": 82, "cache_creation_input_tokens":
        0, "cache_read_input_tokens": 0, "output_tokens": 12}}'
sandlot_format: 1
