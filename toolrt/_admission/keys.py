"""Which calls count as the same, and among whom."""

from toolrt._call import Call, Key


def keys_of(call: Call) -> tuple[Key | None, Key | None]:
    """Give the key under which the call has duplicates, and the one that remembers it."""
    tool, plan = call.tool, call.tool._plan
    session = call.opener.conversation.key
    tenant = session[0]
    sharers: tuple[str | None, ...] = session
    if tool.duplicate_within == "global":
        sharers = ()
    elif tool.duplicate_within == "tenant" and tenant is not None:
        sharers = (tenant,)
    key = plan.key(call.args)
    lane = None if tool.on_duplicate == "allow" else (sharers, tool.name, key)
    if not tool.remember:
        return lane, None
    if tool.duplicate_key == "name":
        key = plan.fingerprint(call.args)
    return lane, (sharers or (tenant,), tool.name, key)  # A result never crosses tenants.
