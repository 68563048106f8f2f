"""Pictures of trees, replies and measurements. Whatever a model or a user wrote stays text."""
