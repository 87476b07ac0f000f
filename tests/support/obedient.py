"""A scripted model whose prompt lists the tool calls to make, so that one script serves sub-agents too.

As a program, it is an application that takes one turn of a conversation: URL DATABASE THREAD PROMPT.
"""

import json
import sys

from deepagents import create_deep_agent
from langgraph.checkpoint.sqlite import SqliteSaver

from sandlot_deepagents import ThreadBackend
from sandlot_testing import Reply, ScriptedModel, ToolCall
from support.chat import chat


def plan(*turns):
    """Each turn is a call, or a list of calls to make at once."""
    return json.dumps([turn if isinstance(turn, list) else [turn] for turn in turns])


def execute(command):
    return {"name": "execute", "input": {"command": command}}


def call(name, **arguments):
    return {"name": name, "input": arguments}


def task(*turns, subagent="general-purpose"):
    return call("task", subagent_type=subagent, description=plan(*turns))


def _obey(request):
    turns, results = [], []
    for message in request.body["messages"]:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "tool_result":
                said = block["content"]
                results.append(said if isinstance(said, str) else said[0]["text"])
            elif message["role"] == "user":
                turns, results = json.JSONDecoder().raw_decode(block["text"])[0], []
        turns = turns[message["role"] == "assistant" :]
    return Reply(tool_calls=[ToolCall(**each) for each in turns[0]]) if turns else json.dumps(results)


def obedient_model():
    """Its last reply is a JSON list of all that its tools gave."""
    return ScriptedModel([_obey] * 40)


def seen(state):
    return json.loads(state["messages"][-1].text)


def thread(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def take_turn(url, database, thread_id, prompt):
    with SqliteSaver.from_conn_string(str(database)) as saver:
        agent = create_deep_agent(chat(url), backend=ThreadBackend(namespace="app"), checkpointer=saver)
        state = agent.invoke({"messages": prompt}, thread(thread_id))
    return [len(state["messages"]), *seen(state)]


if __name__ == "__main__":
    print(json.dumps(take_turn(*sys.argv[1:])))
