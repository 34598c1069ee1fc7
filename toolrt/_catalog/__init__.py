"""Which tools are on offer: lists, mappings, and toolsets that change."""
