"""Images beside text. A run without them imports nothing from here but `layout`."""
