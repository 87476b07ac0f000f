"""LangChain's client for a scripted model."""

from langchain_anthropic import ChatAnthropic

TASK = {"messages": [{"role": "user", "content": "Go."}]}


def chat(url, api_key="scripted-model-dummy-key"):
    # ChatAnthropic never closes its connections, which Python would warn of.
    return ChatAnthropic(
        model="claude-sonnet-4-5",
        base_url=url,
        api_key=api_key,
        max_retries=0,
        default_headers={"Connection": "close"},
    )
