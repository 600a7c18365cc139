"""From Dynamo and FX to the graph dialect."""
