<annotation>
  <image>2008_000006</image>
  <visible_bounds xmin="3.43" ymin="3.59" width="61.84" height="58.28"/>
  <keypoints>
    <keypoint name="corner_7" visible="1" x="37.93" y="36.31"/>
    <keypoint name="corner_3" visible="1" x="36.19" y="29.15"/>
    <keypoint name="corner_6" visible="1" x="53.61" y="37.82"/>
    <keypoint name="corner_9" visible="1" x="30.05" y="38.05"/>
    <keypoint name="corner_8" visible="1" x="42.79" y="45.31"/>
    <keypoint name="corner_5" visible="1" x="45.86" y="31.38"/>
  </keypoints>
</annotation>
