"""What the client and the server agree on, so that a gateway passes things on unchanged."""

# In a request's `_meta`: digests of the conversation that the call is from, and of its tenant.
CONVERSATION = "toolrt/conversation"
TENANT = "toolrt/tenant"
# In a failed result's `_meta`.
STATUS = "toolrt/status"
# In `Tool.metadata`: fields of the tool's MCP declaration, such as `annotations` and `icons`.
DECLARED = "mcp"
