# The context-bias paper's pair VKC to VKR.
src: vkitti:weather=clone,split=all
tgt: vkitti:weather=rain,split=all
probe: {statistics: paper, cam_objects: 3000}
