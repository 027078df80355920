cmake_minimum_required(VERSION 3.16)
project(consumer C)
find_package(ferry ${WANTED} REQUIRED)

add_executable(ping_pong ping_pong.c)
target_link_libraries(ping_pong PRIVATE ferry::ferry)

add_executable(ping_pong_static ping_pong.c)
target_link_libraries(ping_pong_static PRIVATE ferry::static)
