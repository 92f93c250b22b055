"""What owns an engine: it joins the engine to its workers, and changes what both hold."""
