"""The protobuf messages of ML-Agents' protocol 1.5, as far as training uses them.

The names are Recall's own: only the numbers and types of the fields travel. A packed list of floats or of flags is
declared as bytes, which is the same on the wire and lets NumPy read it without a loop.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from recall_rl.episodes.demos.protobuf import message_classes

SERVICE, METHOD = "communicator_objects.UnityToExternalProto", "Exchange"
VERSION = "1.5.0"
OK, QUIT = 200, 400  # a header's status
STEP, RESET = 0, 1  # an input's command
PNG = 1  # a sensor's compression

# Each field is "name number type", and a star marks a list. A map is a list of its entries.
_SCHEMA = {
    "Message": "header 1 Header, output 2 Output, input 3 Input",
    "Header": "status 1 int32",
    # From the game.
    "Output": "step 1 StepOutput, greeting 2 GameGreeting",
    "GameGreeting": "name 1 string, version 2 string, behaviours 5 *Behaviour, package 7 string, features 8 Features",
    "Behaviour": "old_sizes 3 *int32, old_is_continuous 6 int32, name 7 string, actions 9 ActionSizes",
    "ActionSizes": "continuous 1 int32, branch_count 2 int32, branches 3 *int32",
    "StepOutput": "behaviours 2 *AgentsEntry, side_channel 3 bytes",
    "AgentsEntry": "name 1 string, agents 2 Agents",
    "Agents": "items 1 *Agent",
    "Agent": (
        "reward 7 float, done 8 bool, interrupted 9 bool, id 10 int32, forbidden 11 bytes, sensors 13 *Sensor, "
        "group 14 int32, group_reward 15 float"
    ),
    "Sensor": "shape 1 *int32, compression 2 int32, png 3 bytes, floats 4 Floats, mapping 5 *int32, name 8 string",
    "Floats": "data 1 bytes",
    # To the game.
    "Input": "step 1 StepInput, greeting 2 TrainerGreeting",
    "TrainerGreeting": "seed 1 int32, version 2 string, package 3 string, features 4 Features, areas 5 int32",
    "Features": (
        "base 1 bool, several_pngs 2 bool, channel_mapping 3 bool, hybrid_actions 4 bool, variable_length 6 bool, "
        "groups 7 bool"
    ),
    "StepInput": "behaviours 1 *ActionsEntry, command 4 int32, side_channel 5 bytes",
    "ActionsEntry": "name 1 string, actions 2 Actions",
    "Actions": "items 1 *Action",
    "Action": "old_values 1 *float, continuous 6 *float, discrete 7 *int32",
}

Message = message_classes(_SCHEMA)["Message"]


class AgentInfo(Protocol):
    """The message "Agent", for type checkers: protobuf makes its classes at run time."""

    id: int
    group: int  # 0 for none
    reward: float
    group_reward: float
    done: bool
    interrupted: bool  # by a time limit
    forbidden: bytes  # a flag for each choice
    sensors: Sequence[Any]
