class_name Controller
extends Node
## What a Sync node may use of an AIController. Its global name exists only after an import.

var done := false
var reward := 0.0
var needs_reset := false
var n_steps := 0
var reset_after := 1000
var onnx_model_path := ""
var onnx_model
var observation_space := {"obs": {"size": [2], "space": "box"}}
var action_space := {"turn": {"size": 2, "action_type": "discrete"}}


func get_obs_space() -> Dictionary:
	return observation_space


func get_action_space() -> Dictionary:
	return action_space


func get_info() -> Dictionary:
	return {}


func get_done() -> bool:
	return done


func set_done_false() -> void:
	done = false
