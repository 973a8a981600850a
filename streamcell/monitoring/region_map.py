def region_map(learner, step, inputs):
    return None
