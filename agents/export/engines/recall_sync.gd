extends "res://addons/godot_rl_agents/sync.gd"
## A Sync node that plays what Recall exports. Use it as your Sync node's script.
##
## It keeps each agent's memory and clears it when an episode ends. In training, it tells Recall
## which episodes the controller's `reset_after` has ended.

## A policy in GDScript, beside this script or as a full path. It plays unless a trainer is
## listening or Control Mode is Human. Leave it empty to play the Onnx Model Path.
@export_file("*.gd") var policy_path := ""
## A policy in GDScript samples its actions if that scored better after its training, or if
## Deterministic Inference is off. This has it take the likeliest in either case.
@export var always_likeliest := false

## By controller: its policy in GDScript, or else its memory and its last choices as one-hot.
var _policies := {}
var _memories := {}
var _choices := {}
## By controller: the observation keys that it declares, which are those it was trained on.
var _observed_keys := {}
## By controller: what it saw as its time ran out, until the end of that episode has been told.
var _last_observations := {}
var _frames_left := {}


## Clears an agent's memory. Only needed where an episode ends without setting `done`.
func forget(agent: Node) -> void:
	_memories.erase(agent)
	_choices.erase(agent)
	if _policies.has(agent):
		_policies[agent].reset()


func _initialize_inference_agents():
	if policy_path.is_empty():
		super()
		return
	if not connected:
		agents_inference.append_array(agents_training)
		agents_training.clear()
	for agent in agents_inference:
		var own_path: String = agent.onnx_model_path
		var path := own_path if own_path.ends_with(".gd") else policy_path
		if path.is_relative_path():
			path = get_script().resource_path.get_base_dir().path_join(path)
		_policies[agent] = load(path).new()
	_set_heuristic("model", agents_inference)


func _physics_process(delta):
	for agent in agents_training + agents_inference:
		_watch_time_limit(agent)
	super(delta)


## Games reset a controller as `n_steps` reaches `reset_after`, or a frame or two later. Some set
## `done` then and some do not, and none says why.
func _watch_time_limit(agent) -> void:
	var left: int = agent.reset_after - agent.n_steps
	var before: int = _frames_left.get(agent, left)
	_frames_left[agent] = left
	if left < -2:  # this game ignores the limit
		_last_observations.erase(agent)
	elif left in [0, 1] and left < before:
		_last_observations[agent] = agent.get_obs().duplicate(true)
	elif left > before and _last_observations.has(agent):
		agent.done = true


func _send_dict_as_json_message(message):
	if message["type"] == "reset":
		_last_observations.clear()
	if message["type"] == "step":
		var infos := []
		for index in agents_training.size():
			var agent: Node = agents_training[index]
			var info: Dictionary = message["info"][index].duplicate() if message.has("info") else {}
			if message["done"][index] and _last_observations.has(agent):
				var last: Dictionary = _last_observations[agent]
				info.merge({"TimeLimit.truncated": true, "terminal_observation": last})
				_last_observations.erase(agent)
			infos.append(info)
		message["info"] = infos
	super(message)


func _inference_process():
	if agents_inference.is_empty():
		return
	# Every agent observes before any acts, as in training.
	var observations: Array = _get_obs_from_agents(agents_inference)
	var actions := []
	for index in agents_inference.size():
		var agent: Node = agents_inference[index]
		# The observation that comes with `done` is the first of a new episode.
		if agent.get_done():
			forget(agent)
			_last_observations.erase(agent)
			# Before the action, since `set_action` may itself end the episode.
			agent.set_done_false()
		var ask := _ask_policy if _policies.has(agent) else _ask_model
		actions.append(ask.call(agent, observations[index]))
	_set_agent_actions(actions, agents_inference)
	get_tree().set_pause(false)


func _ask_policy(agent, observation: Dictionary) -> Dictionary:
	var policy = _policies[agent]
	var inputs := []
	for key in policy.OBSERVATIONS:
		inputs.append_array(_numbers(observation[key]))
	var arguments := [inputs, _masks(agent)]
	# Older plugins have no such setting. It is on by default, so then the policy decides.
	if always_likeliest or get("deterministic_inference") == false:
		arguments.append(always_likeliest)
	var flat: Array = policy.callv("act", arguments)

	var space: Dictionary = agent.get_action_space()
	var action := {}
	var first := 0
	for key in policy.ACTIONS if space.has_all(policy.ACTIONS.keys()) else space:
		var is_discrete: bool = space[key]["action_type"] == "discrete"
		var size: int = 1 if is_discrete else space[key]["size"]
		action[key] = flat[first] if is_discrete else flat.slice(first, first + size)
		first += size
	return action


## This needs Godot's .NET edition, and the plugin from commit 585dec7 (May 2025) on.
func _ask_model(agent, observation: Dictionary) -> Dictionary:
	if not _observed_keys.has(agent):
		_observed_keys[agent] = agent.get_obs_space().keys()
	var inputs := {}
	for key in _observed_keys[agent]:
		inputs[key] = _numbers(observation[key])

	# The output holds the logits, two slots for each continuous value, and then the memory.
	var model = agent.onnx_model
	var space: Dictionary = agent.get_action_space()
	var sizes := {"discrete": 0, "continuous": 0}
	for part in space.values():
		sizes[part["action_type"]] += int(part["size"])
	var logit_count: int = sizes["discrete"]
	var memory_start: int = logit_count + 2 * sizes["continuous"]
	var memory_size: int = model.action_output_size - memory_start
	if memory_size > 0:
		inputs["recall_memory"] = _memories.get(agent, _filled(memory_size, 0.0))
	if memory_size > 0 and logit_count > 0:
		var masks := _masks(agent)
		inputs["recall_masks"] = masks if masks else _filled(logit_count, 1.0)
		inputs["recall_choices"] = _choices.get(agent, _filled(logit_count, 0.0))

	var output: Array = model.run_inference(inputs, 1)["output"]
	# By name, so that this script also loads with a plugin that has other arguments there.
	var action: Dictionary = call("_extract_action_dict", output, space, model.action_means_only)
	if memory_size > 0:
		_memories[agent] = output.slice(memory_start)
		_choices[agent] = _one_hot(action, space)
	return action


func _masks(agent) -> Array:
	if agent.has_method("action_masks"):
		return _numbers(agent.action_masks())
	var info: Dictionary = agent.get_info() if agent.has_method("get_info") else {}
	return _numbers(info.get("action_mask", info.get("action_masks", [])))


func _one_hot(action: Dictionary, space: Dictionary) -> Array:
	var flags := []
	for key in space:
		if space[key]["action_type"] == "discrete":
			for choice in int(space[key]["size"]):
				flags.append(1.0 if choice == action[key] else 0.0)
	return flags


## A number, nested arrays or an image in hexadecimal, as a flat array.
func _numbers(value) -> Array:
	if value is String:
		return Array(value.hex_decode())
	if value is float or value is int or value is bool:
		return [float(value)]
	var flat := []
	for item in value:
		if item is float:
			flat.append(item)
		else:
			flat.append_array(_numbers(item))
	return flat


func _filled(size: int, value: float) -> Array:
	return range(size).map(func(_index): return value)
