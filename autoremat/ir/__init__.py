"""The joint graph, and facts about its operators."""
