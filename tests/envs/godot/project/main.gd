extends Node
## Adds a controller for each entry of res://agents.json, with that entry's properties.


func _enter_tree() -> void:
	seed(1)
	for entry in JSON.parse_string(FileAccess.get_file_as_string("res://agents.json")):
		var agent: Controller = load(entry["class"]).new()
		for property in entry:
			agent.set(property, entry[property])
		agent.add_to_group("AGENT")
		add_child(agent)
