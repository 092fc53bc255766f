def tool(name, description=None, **more):
    return {"name": name, "description": description, **more}


def arguments(**properties):
    return {"type": "object", "properties": properties}


TOOLS = [
    tool("mcp__slack__list_channels", "List the channels of a workspace."),
    tool("mcp__slack__send_message", "Post a message to a channel."),
    tool("mcp__gmail__send_message", "Send an email. Unlike Slack, it takes attachments."),
    tool("mcp__serena__find_referencing_symbols", "Find symbols that refer to a symbol. Find the symbol first."),
    tool("mcp__serena__find_symbol", "Looks through the code base."),
    tool("createPullRequest", "Propose a change.", server="GitHub"),
    tool("parseHTMLTable"),
    tool("get_weather", "The forecast for a city.", input_schema=arguments(unit={"enum": ["celsius", 3]})),
    tool("keyvault_secret_delete", "Deletes a secret."),
    tool("calculator", "Evaluates arithmetic."),
    tool("update_status", "Sets presence."),
    tool("who_am_i"),
    tool("lights_on", "Turn the lights on."),
    tool("lights_off", "Turn the lights off."),
    tool("tickets", "查询火车票余票信息"),
    tool("honyaku", "テキストを翻訳します"),
    tool("nalssi", "날씨를 알려줍니다"),
    tool("mausam", "मौसम की जानकारी"),
    tool("menu", "Carte du café"),
]
