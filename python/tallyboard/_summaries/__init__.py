"""One module for each kind of payload. They know neither writer's signatures nor its naming."""
