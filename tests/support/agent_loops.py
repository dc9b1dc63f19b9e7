"""Runs a tool loop through an agent framework at its defaults, whole and then streamed, and prints what happened.

Usage: agent_loops.py FRAMEWORK MODEL. The environment names the server, and turns tracing off before any import.
"""

import asyncio
import json
import sys

QUESTION = "What is the weather in Zürich?"
cities = []


def weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "It is 23 degrees."


async def openai_agents(model, stream):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", tools=[function_tool(weather)])
    if not stream:
        return (await Runner.run(agent, QUESTION)).final_output
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_ai(model, stream):
    from pydantic_ai import Agent

    async def watch(_, events):
        async for _ in events:
            pass

    agent = Agent(f"openai:{model}", tools=[weather])
    return (await agent.run(QUESTION, event_stream_handler=watch if stream else None)).output


async def langchain(model, stream, **settings):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model=model, **settings), tools=[weather])
    question = {"messages": [("user", QUESTION)]}
    if not stream:
        return (await agent.ainvoke(question))["messages"][-1].text
    events = [event async for event in agent.astream(question, stream_mode=["messages", "values"])]
    return events[-1][1]["messages"][-1].text


async def langchain_responses(model, stream):
    return await langchain(model, stream, use_responses_api=True)


async def anthropic(model, stream):
    from anthropic import Anthropic, beta_tool

    messages = [{"role": "user", "content": QUESTION}]
    runner = Anthropic().beta.messages.tool_runner(
        model=model, max_tokens=1024, tools=[beta_tool(weather)], messages=messages, stream=stream
    )
    return runner.until_done().content[-1].text


FRAMEWORKS = {f.__name__: f for f in (openai_agents, pydantic_ai, langchain, langchain_responses, anthropic)}


def _stay_on_loopback(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}.get(event)
    if host and host() not in ("127.0.0.1", b"127.0.0.1"):
        raise PermissionError(f"{event} of {host()}")


async def _main(framework, model):
    for stream in (False, True):
        cities.clear()
        answer = await FRAMEWORKS[framework](model, stream)
        print(json.dumps({"cities": cities, "answer": answer}))


if __name__ == "__main__":
    sys.addaudithook(_stay_on_loopback)
    asyncio.run(_main(*sys.argv[1:]))
