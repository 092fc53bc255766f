"""The reconciler: sends what the client asks for now as an extension of what the API has already seen."""
