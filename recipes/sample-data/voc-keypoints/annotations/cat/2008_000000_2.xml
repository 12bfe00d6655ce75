<annotation>
  <image>2008_000000</image>
  <visible_bounds xmin="65.66" ymin="3.67" width="61.69" height="56.4"/>
  <keypoints>
    <keypoint name="corner_1" visible="1" x="95.3" y="23.56"/>
    <keypoint name="corner_7" visible="1" x="88.91" y="47.31"/>
    <keypoint name="corner_9" visible="1" x="83.45" y="26.95"/>
    <keypoint name="corner_6" visible="1" x="103.29" y="48.4"/>
    <keypoint name="corner_8" visible="1" x="79.11" y="36.4"/>
    <keypoint name="corner_4" visible="1" x="109.91" y="29.2"/>
    <keypoint name="corner_3" visible="1" x="112.25" y="18.47"/>
    <keypoint name="corner_5" visible="1" x="115.0" y="40.11"/>
  </keypoints>
</annotation>
