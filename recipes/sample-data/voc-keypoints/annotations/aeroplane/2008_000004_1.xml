<annotation>
  <image>2008_000004</image>
  <visible_bounds xmin="1.26" ymin="0.83" width="59.27" height="56.11"/>
  <keypoints>
    <keypoint name="corner_7" visible="1" x="33.28" y="31.74"/>
    <keypoint name="corner_1" visible="1" x="24.56" y="23.72"/>
    <keypoint name="corner_5" visible="1" x="45.21" y="33.39"/>
    <keypoint name="corner_8" visible="1" x="29.56" y="44.63"/>
    <keypoint name="corner_3" visible="1" x="35.5" y="26.34"/>
    <keypoint name="corner_2" visible="1" x="36.97" y="12.53"/>
  </keypoints>
</annotation>
