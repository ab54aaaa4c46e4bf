"""CACTUs: clustered tasks with the MAML learner, or with the ProtoNet learner."""
