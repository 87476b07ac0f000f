"""The MCP server, `sandlot mcp`. Its flags and tools are public, and these modules are not."""
