# The context-bias paper's pair VKC to VKO.
src: vkitti:weather=clone,split=all
tgt: vkitti:weather=overcast,split=all
probe: {statistics: paper, cam_objects: 3000}
