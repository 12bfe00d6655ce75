<annotation>
  <image>2008_000009</image>
  <visible_bounds xmin="67.43" ymin="1.28" width="59.53" height="58.32"/>
  <keypoints>
    <keypoint name="corner_7" visible="1" x="84.14" y="43.8"/>
    <keypoint name="corner_2" visible="1" x="102.31" y="21.0"/>
    <keypoint name="corner_4" visible="1" x="110.42" y="30.38"/>
    <keypoint name="corner_5" visible="1" x="109.79" y="42.54"/>
    <keypoint name="corner_1" visible="1" x="95.84" y="21.35"/>
    <keypoint name="corner_3" visible="1" x="115.59" y="18.57"/>
  </keypoints>
</annotation>
